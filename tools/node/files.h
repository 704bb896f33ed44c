/*
 * What Weft puts on a node and `weft uninstall` takes away. Paths are below a root, which is empty
 * on the node itself. Functions return 0, or log the cause and return an errno.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>

#define NODE_BPFFS "/sys/fs/bpf"
#define NODE_PLUGIN_DIR "/opt/cni/bin"
#define NODE_PLUGIN "weft-cni"
#define NODE_PLUGIN_LIBS "weft-cni-lib-*"
#define NODE_CLI_DIR "/opt/weft"

/* The result lasts until the end of the enclosing block. A path that is too long becomes empty. */
#define path_join(folder, name) path_join_into((char[PATH_MAX]){ 0 }, folder, name)
char *path_join_into(char out[PATH_MAX], const char *folder, const char *name);

/* Creates the folder if need be, and replaces the file by rename unless it is the same. */
int install_file(const char *source, const char *folder, const char *name);

/* Follows no link. Succeeds if the path is absent. */
int remove_tree(const char *path);

/* Removes the folder's entries that match a shell pattern, except `keep`, which may be NULL. */
int remove_matching(const char *folder, const char *pattern, const char *keep);

/* Whether the path is a mount of a folder that the host has removed, which stays empty. */
bool folder_is_removed(const char *path);

bool agent_is_listening(const char *run_dir);

int sysctl_read(const char *name, long *out);
int sysctl_write(const char *name, long value);
