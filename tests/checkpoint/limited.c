/* Preloaded into a process, this makes its file systems as limited as a cluster's. The environment says how:
 *   LOCK_ERROR, FOLDER_RENAME_ERROR, FILE_RENAME_ERROR, FOLDER_SYNC_ERROR   the errno of each such call
 * Only paths with "/limited/" in them are affected. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((int (*)(long, long, long))dlsym(RTLD_NEXT, name))

static int fails(const char *setting, const char *path) {
  const char *code = getenv(setting);
  if (!code || !strstr(path, "/limited/")) return 0;
  errno = atoi(code);
  return 1;
}

static int fails_on(const char *setting, int descriptor) {
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && fails(setting, path);
}

int flock(int descriptor, int kind) {
  return fails_on("LOCK_ERROR", descriptor) ? -1 : REAL("flock")(descriptor, kind, 0);
}

#define CONTROL(name)                                                                               \
  int name(int descriptor, int command, ...) {                                                      \
    va_list rest;                                                                                   \
    va_start(rest, command);                                                                        \
    long argument = va_arg(rest, long);                                                             \
    va_end(rest);                                                                                   \
    int locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK ||              \
                command == F_OFD_SETLKW;                                                            \
    if (locks && fails_on("LOCK_ERROR", descriptor)) return -1;                                     \
    return REAL(#name)(descriptor, command, argument);                                              \
  }
CONTROL(fcntl)
CONTROL(fcntl64)

int rename(const char *old, const char *new) {
  struct stat status;
  int folder = !lstat(old, &status) && S_ISDIR(status.st_mode);
  if (fails(folder ? "FOLDER_RENAME_ERROR" : "FILE_RENAME_ERROR", old)) return -1;
  return REAL("rename")((long)old, (long)new, 0);
}

int fsync(int descriptor) {
  struct stat status;
  int folder = !fstat(descriptor, &status) && S_ISDIR(status.st_mode);
  return folder && fails_on("FOLDER_SYNC_ERROR", descriptor) ? -1 : REAL("fsync")(descriptor, 0, 0);
}
