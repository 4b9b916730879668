# Sparse4D v3 with ResNet-50, on six cameras; seeded weights unless --weights gives the authors'
model: edgeexport.models.sparse4d:sparse4d_r50
seeded: true
inputs:
  images:
    shape: [6, 3, 256, 704]
    image: {color: rgb, resize: bottom, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  lidar2img: {shape: [6, 4, 4]}
  pose: {shape: [4, 4], dtype: float64}
  timestamp: {shape: [], dtype: float64}
  features: {shape: [600, 256]}
  anchors: {shape: [600, 11]}
  confidence: {shape: [600]}
  track_ids: {shape: [600], dtype: int64}
  issued: {shape: [], dtype: int64}
rig: [lidar2img]
state:
  features: next_features
  anchors: next_anchors
  confidence: next_confidence
  track_ids: next_track_ids
  issued: next_issued
  last_pose: inputs.pose
  last_timestamp: inputs.timestamp
outputs:
  boxes: {kind: boxes_3d}
  scores: {kind: class_scores}
  labels: {kind: class_ids}
  ids: {kind: track_ids}
target: j6m
precision: auto
