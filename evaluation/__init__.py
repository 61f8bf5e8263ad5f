"""Loss, generation metrics, benchmarks and plots of trained models."""
