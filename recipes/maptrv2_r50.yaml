# MapTRv2 with ResNet-50 and the LSS encoder; seeded weights unless --weights gives the authors'
model: edgeexport.models.maptr:maptrv2_r50
seeded: true
inputs:
  images:
    shape: [6, 3, 480, 800]
    image: {color: rgb, resize: pad, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  camera2ego: {shape: [6, 4, 4]}
  camera_intrinsics: {shape: [6, 4, 4]}
  img_aug_matrix: {shape: [6, 4, 4]}
  lidar2ego: {shape: [4, 4]}
rig: [camera2ego, camera_intrinsics, img_aug_matrix, lidar2ego]
outputs:
  logits: {kind: class_logits}
  points: {kind: polylines}
swaps:
  VoxelPooling: edgeexport.models.swaps:SampledPooling
target: j6m
precision: auto
