"""MultiCBR: three graph views with self-contrastive learning (Ma et al., 2024)."""
