"""The messages of attnd.proto. scripts/generate writes attnd_pb2."""
