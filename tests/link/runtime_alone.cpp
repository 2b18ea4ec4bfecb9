// The test is the link: this program takes in all of the runtime, and none of the compiler or LLVM.
int main() { return 0; }
