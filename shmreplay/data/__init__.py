"""The data model: nests, specs, conversion, row formats, and how rows become batches."""
