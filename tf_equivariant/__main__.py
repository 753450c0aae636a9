from tf_equivariant.commands import main

main()
