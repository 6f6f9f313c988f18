"""The files of batch jobs, which the command and the server share."""
