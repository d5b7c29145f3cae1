! Stands for a simulator: it reads input.txt, and writes output.txt, in its working directory.
program simulator
    integer :: n
    open (10, file="input.txt")
    read (10, *) n
    open (11, file="output.txt")
    write (11, *) n * n
end program
