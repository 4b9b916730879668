format: 1
model: bundle/source.onnx
inputs:
  image:
    shape: [1, 3, 8, 8]
    image: {color: bgr, resize: letterbox, mean: [0.5], std: [0.25]}
outputs:
  logits: {kind: class_logits}
target: sa8775p
precision: top:1
calibration: {data: bundle/samples, samples: 4, method: percentile, percentile: 99.99}
accuracy: {sqnr_db: 20}
overrides:
  "body.*": {bits: 16}
seed: 1
