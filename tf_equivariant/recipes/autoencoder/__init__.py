"""The autoencoder and the denoising autoencoder, which are AEAE's baselines."""
