from basicts_ext.cli import main

main()
