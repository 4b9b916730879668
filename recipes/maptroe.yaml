# Horizon's MapTROE: HENet-TinyM, an SD map and one query a polyline; seeded weights
model: edgeexport.models.maptr:maptroe
seeded: true
inputs:
  images:
    shape: [6, 3, 480, 800]
    image: {color: rgb, resize: pad, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  ego2img: {shape: [6, 4, 4]}
  sd_map: {shape: [1, 50, 100], optional: true}
rig: [ego2img]
outputs:
  logits: {kind: class_logits}
  points: {kind: polylines}
swaps:
  CameraAttention: edgeexport.models.swaps:SampledCameraAttention
target: j6m
precision: auto
