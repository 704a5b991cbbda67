"""The evaluation protocol, statistics, the verdict, probes and image metrics."""
