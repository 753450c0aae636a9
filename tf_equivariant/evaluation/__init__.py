"""Evaluation of exports and feature files. It never imports a method.

`feature_scores` has the kNN, linear, SVM and clustering protocols, `probes` has the AET papers'
probes of frozen layers, `equivariance` tests a model's own task, and `retrieval` needs no labels.
"""
