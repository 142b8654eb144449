// Links libc alone. With an argument, it then has libc load a library that calls dlsym, as a name service would.
void *__libc_dlopen_mode(const char *name, int mode), *__libc_dlsym(void *library, const char *name);

int main(int count, char **arguments) {
    if (count == 1) return 0;
    int (*depth)(void) = __libc_dlsym(__libc_dlopen_mode(arguments[1], 2), "depth");
    return depth() != 1;
}
