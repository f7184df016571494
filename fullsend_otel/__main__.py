from fullsend_otel._cli import main

main(prog_name="fullsend-otel")
