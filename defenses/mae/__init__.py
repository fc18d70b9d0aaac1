"""The masked adaptive ensemble of Lin et al. (CIKM 2024)."""
