// Preloaded, it makes everything under $ODD_FOLDER behave as the words in $ODD_WAYS say:
//   no-locks     fcntl locks and flock fail with ENOSYS, as on Lustre without its flock option;
//   busy-rename  a folder with an open file in it cannot be renamed, as on WSL's /mnt/c;
//   no-rename    no folder can be renamed, as on a mounted object store;
//   silly-unlink an open file is renamed, not removed, as on NFS. (NFS removes it once it closes.)
// It sees the open files of this process alone.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((int (*)())dlsym(RTLD_NEXT, name))

static int starts_with(const char* text, const char* start) {
  return strncmp(text, start, strlen(start)) == 0;
}

static int applies(const char* way, const char* path) {
  return strstr(getenv("ODD_WAYS"), way) && starts_with(path, getenv("ODD_FOLDER"));
}

static const char* path_of(int fd, char* path) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  const ssize_t length = readlink(link, path, PATH_MAX - 1);
  path[length < 0 ? 0 : length] = 0;
  return path;
}

static int is_open_at_or_under(const char* place) {
  char path[PATH_MAX];
  for (int fd = 0; fd < 256; ++fd) {
    if (!starts_with(path_of(fd, path), place)) continue;
    if (path[strlen(place)] == 0 || path[strlen(place)] == '/') return 1;
  }
  return 0;
}

static int fail(int number) {
  errno = number;
  return -1;
}

static int has_no_locks(int fd) {
  char path[PATH_MAX];
  return applies("no-locks", path_of(fd, path));
}

int fcntl(int fd, int command, ...) {
  va_list arguments;
  va_start(arguments, command);
  void* const argument = va_arg(arguments, void*);
  va_end(arguments);
  if ((command == F_OFD_SETLK || command == F_OFD_GETLK) && has_no_locks(fd)) return fail(ENOSYS);
  return REAL("fcntl")(fd, command, argument);
}

int fcntl64(int fd, int command, ...) __attribute__((alias("fcntl")));

int flock(int fd, int kind) { return has_no_locks(fd) ? fail(ENOSYS) : REAL("flock")(fd, kind); }

int rename(const char* from, const char* to) {
  struct stat status;
  if (stat(from, &status) == 0 && S_ISDIR(status.st_mode)) {
    if (applies("no-rename", from)) return fail(ENOSYS);
    if (applies("busy-rename", from) && is_open_at_or_under(from)) return fail(EACCES);
  }
  return REAL("rename")(from, to);
}

int unlink(const char* path) {
  if (!applies("silly-unlink", path) || !is_open_at_or_under(path)) return REAL("unlink")(path);
  char hidden[PATH_MAX];
  snprintf(hidden, sizeof hidden, "%.*s/.nfs0001", (int)(strrchr(path, '/') - path), path);
  return REAL("rename")(path, hidden);
}
