"""From text, tables, sounds and arrays to a model's inputs. Images have a package of their own."""
