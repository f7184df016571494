"""Makes runs of ours from upstream fullsend's output directories."""
