/* Loaded into the processes under test with LD_PRELOAD. It adds the seconds in $SHIM/clock to their wall clock. On
   fsync it writes a snapshot to $SHIM/synced/INODE: a file's contents, or a directory's entries with their inodes. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *clock_offset_s;

__attribute__((constructor)) static void map_clock_offset(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/clock", getenv("SHIM"));
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    clock_offset_s = mmap(NULL, sizeof *clock_offset_s, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
}

int clock_gettime(clockid_t clock_id, struct timespec *timestamp) {
    int status = syscall(SYS_clock_gettime, clock_id, timestamp);
    if (clock_id == CLOCK_REALTIME && clock_offset_s) timestamp->tv_sec += *clock_offset_s;
    return status;
}

time_t time(time_t *result) {
    struct timespec timestamp;
    clock_gettime(CLOCK_REALTIME, &timestamp);
    return result ? *result = timestamp.tv_sec : timestamp.tv_sec;
}

int fsync(int fd) {
    struct stat file_stat;
    char source_path[64], snapshot_path[4096], temporary_path[4200];
    if (fstat(fd, &file_stat)) return -1;
    snprintf(source_path, sizeof source_path, "/proc/self/fd/%d", fd);
    snprintf(snapshot_path, sizeof snapshot_path, "%s/synced/%lu", getenv("SHIM"), (unsigned long)file_stat.st_ino);
    snprintf(temporary_path, sizeof temporary_path, "%s.%ld", snapshot_path, syscall(SYS_gettid));
    int snapshot_fd = open(temporary_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    int has_failed = snapshot_fd < 0;
    if (S_ISDIR(file_stat.st_mode)) {
        DIR *directory = opendir(source_path);
        for (struct dirent *entry; directory && (entry = readdir(directory));)
            has_failed |= dprintf(snapshot_fd, "%lu %s\n", (unsigned long)entry->d_ino, entry->d_name) < 0;
        if (directory) closedir(directory);
    } else {
        /* Closing a second descriptor would release SQLite's locks, so read from fd unless it is write-only. */
        int read_fd = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(source_path, O_RDONLY | O_CLOEXEC) : fd;
        for (off_t offset = 0; !has_failed && offset < file_stat.st_size;)
            has_failed = sendfile(snapshot_fd, read_fd, &offset, file_stat.st_size - offset) <= 0;
        if (read_fd != fd) close(read_fd);
    }
    close(snapshot_fd);
    return has_failed ? -1 : rename(temporary_path, snapshot_path);
}

int fdatasync(int fd) { return fsync(fd); }
