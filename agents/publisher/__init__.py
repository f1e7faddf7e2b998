"""The publisher: snapshots in, versions out, and the verdict on a canary."""
