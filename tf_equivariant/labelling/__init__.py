"""Semi-supervised classification, active learning and label auditing, on frozen features."""
