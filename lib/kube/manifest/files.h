/* Visits the objects in the files, folders and standard input that a command line names. */
#pragma once

#include "lib/kube/manifest/manifest.h"

/*
 * The path is a file, "-" for standard input, or a folder: then every .yaml, .yml and .json file in
 * it and below it is read, except hidden ones. Stops at the first fault, with "FILE:LINE: cause" in
 * the message.
 */
int manifest_visit_path(const char *path, manifest_visitor *visit, void *context,
			struct parse_error *error);
