# A narrow Sparse4D v3, trained on the synthetic drive
model: edgeexport.models.small:sparse4d_small
inputs:
  images:
    shape: [6, 3, 48, 160]
    image: {color: rgb, resize: bottom, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  lidar2img: {shape: [6, 4, 4]}
  pose: {shape: [4, 4], dtype: float64}
  timestamp: {shape: [], dtype: float64}
  features: {shape: [32, 48]}
  anchors: {shape: [32, 11]}
  confidence: {shape: [32]}
  track_ids: {shape: [32], dtype: int64}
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
calibration: {data: "drive:40x10:2"}
finetune:
  loss: edgeexport.models.training.finetuning:box_loss
  steps: 200
  learning_rate: 0.3
  schedule: cosine
