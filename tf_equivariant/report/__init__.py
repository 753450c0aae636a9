"""The report: one HTML file in which to look at clusters and to label them."""
