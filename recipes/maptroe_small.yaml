# A narrow MapTROE, trained on the synthetic drive
model: edgeexport.models.small:maptroe_small
inputs:
  images:
    shape: [6, 3, 48, 160]
    image: {color: rgb, resize: bottom, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  ego2img: {shape: [6, 4, 4]}
  sd_map: {shape: [1, 20, 40], optional: true}
rig: [ego2img]
outputs:
  logits: {kind: class_logits}
  points: {kind: polylines}
swaps:
  CameraAttention: edgeexport.models.swaps:SampledCameraAttention
target: j6m
precision: auto
calibration: {data: "drive:400x3:2"}
finetune:
  loss: edgeexport.models.training.finetuning:map_loss
  steps: 800
  validation_samples: 96
  learning_rate: 0.3
  schedule: cosine
