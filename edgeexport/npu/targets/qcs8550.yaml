extends: sa8775p
description: Qualcomm QCS8550, one Hexagon HTP core
qnn_soc_model: {assumed: 43}  # that of the SM8550
rates:
  frame_ms: {fitted: 0.208}
