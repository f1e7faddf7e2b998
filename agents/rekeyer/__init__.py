"""The rekeyer: it copies an input to a topic that is partitioned by auction."""
