"""The driver's side of the job protocol: it checks what workers send, and writes it to run directories."""
