# MapTR-tiny with BEVFormer's encoder; seeded weights unless --weights gives the authors'
model: edgeexport.models.maptr:maptr_tiny_bevformer
seeded: true
inputs:
  images:
    shape: [6, 3, 480, 800]
    image: {color: rgb, resize: pad, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  lidar2img: {shape: [6, 4, 4]}
  can_bus: {shape: [18], optional: true}
rig: [lidar2img]
outputs:
  logits: {kind: class_logits}
  points: {kind: polylines}
swaps:
  CameraAttention: edgeexport.models.swaps:SampledCameraAttention
target: j6m
precision: auto
