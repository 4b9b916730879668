# A narrow PETR, trained on the synthetic drive
model: edgeexport.models.small:petr_small
inputs:
  images:
    shape: [6, 3, 48, 160]
    image: {color: rgb, resize: bottom, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  lidar2img: {shape: [6, 4, 4]}
rig: [lidar2img]
outputs:
  boxes: {kind: boxes_3d}
  scores: {kind: class_scores}
  labels: {kind: class_ids}
target: j6m
precision: auto
calibration: {data: "drive:400x3:2", samples: 128}
finetune:
  loss: edgeexport.models.training.finetuning:box_loss
  steps: 800
  validation_samples: 96
  learning_rate: 0.3
  schedule: cosine
