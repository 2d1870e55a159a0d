"""The training code: data sets, loaders, backbones, losses, methods, the training loop and the Ray Tune trainable."""
