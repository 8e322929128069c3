"""The matting network: distillation of MODNet on real portraits."""
