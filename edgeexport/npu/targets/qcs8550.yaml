extends: sa8775p
description: Qualcomm QCS8550, one Hexagon HTP core
rates:
  frame_ms: {assumed: 0.2}
