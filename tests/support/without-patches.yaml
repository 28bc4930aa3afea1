# For tests that look only at findings. Verifying patches would take most of their time.
device: emulated-mps
explain: { patch_tries: 0 }
libraries:
  default: { supports: [float16, bfloat16, autocast, backward, strided, channels_last] }
