format: 1
model: source.onnx
args: {}
weights: null
seeded: false
inputs:
  image:
    shape: [1, 3, 8, 8]
    dtype: float32
    image: null
    optional: false
outputs:
  logits: {kind: class_logits, background: none, frame: null, classes: null}
target: j6m
precision: auto
max_latency: null
calibration: {data: samples, samples: 32, method: gradient, percentile: 99.99}
finetune: {steps: 500, batch: 4, learning_rate: 0.02, schedule: constant, learn_scales: false,
  loss: null, distill: 0.0, samples: 2000, validation_samples: 32}
accuracy: {agreement: 96.0, sqnr_db: 25.0, state_db: 15.0, confidence: null}
overrides: {}
rig: {}
state: {}
swaps: {}
swap_args: {}
skip_rules: []
device: cpu
seed: 0
versions: {edgeexport: 0.1.0, numpy: 2.4.6, onnx: 1.24.0, onnxruntime: 1.32.0, onnxscript: 0.7.2,
  pillow: 13.0.0, scipy: 1.17.1, torch: 2.13.0+cpu}
