"""`hyperacc tune`. `inside` runs in a trial's processes; the rest starts them and never imports torch."""
