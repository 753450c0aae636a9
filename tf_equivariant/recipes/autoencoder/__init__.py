"""The plain and the denoising autoencoder: AEAE's baselines."""
