from mla_moe.cli import main

main()
