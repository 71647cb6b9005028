"""Other projects' kernels, declared through the public interface."""
