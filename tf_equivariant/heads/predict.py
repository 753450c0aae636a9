from tf_equivariant.labelling.predict import predict

__all__ = ["predict"]
