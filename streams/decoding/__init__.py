"""From text, JSON and packed records to frames of events. Files and topics share this."""
