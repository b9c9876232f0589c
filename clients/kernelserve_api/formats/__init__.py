"""Bodies and files. Readers view their buffer; writers return parts that view their arrays."""
