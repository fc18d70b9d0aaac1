"""Where an attack's gradients come from: views of a model, and faster copies of it."""
