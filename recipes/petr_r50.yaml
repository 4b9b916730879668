# PETR with a deformable ResNet-50, on six cameras; seeded weights unless --weights gives the authors'
model: edgeexport.models.petr:petr_r50
seeded: true
inputs:
  images:
    shape: [6, 3, 512, 1408]
    # BGR pixels less (103.53, 116.28, 123.675), not divided by anything
    image: {color: bgr, resize: bottom, mean: [0.406, 0.456, 0.485], std: [0.00392156862745098]}
  lidar2img: {shape: [6, 4, 4]}
rig: [lidar2img]
outputs:
  boxes: {kind: boxes_3d}
  scores: {kind: class_scores}
  labels: {kind: class_ids}
target: j6m
precision: auto
