/*
 * Keeps the conflist in place. Its presence turns the node Ready, so it is first written once ADD
 * can be served. It is never taken away: pods keep running without the agent.
 */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "agent/core/agent.h"
#include "agent/cluster/cluster.h"
#include "agent/conflist/merge.h"
#include "agent/host/host.h"
#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/log.h"

#define CHECK_PERIOD_MS 2000
#define CONFLIST_SIZE_MAX (1 << 20)

DEFINE_AUTO(DIR *, closedir)

struct conflist {
	struct agent *agent;
	const char *dir;
	char path[PATH_MAX];
	char socket_path[PATH_MAX];

	cJSON *last_good; /* has the chained plugins, should the file be lost */
	bool was_unreadable;
	int error;			 /* of the last write */
	char outranked_by[NAME_MAX + 1]; /* the file that the runtime will prefer; empty if none */
};

static struct conflist conflist;

/* -EINVAL stands for any content that is not a JSON object. */
static int read_conflist(cJSON **out)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *text = NULL;
	size_t size;
	int err = file_read(conflist.path, CONFLIST_SIZE_MAX, &text, &size);

	if (err)
		return err;
	if (json_parse(&json, text, size, NULL) || !cJSON_IsObject(json))
		return -EINVAL;
	*out = take(json);
	return 0;
}

static int write_conflist(const cJSON *json)
{
	AUTO(free) char *text = json ? cJSON_Print(json) : NULL;
	size_t size = text ? strlen(text) : 0;
	int err = text ? file_make_dirs(conflist.dir, 0755) : -ENOMEM;

	if (err)
		return err;
	text[size] = '\n';
	return file_write_atomic(conflist.path, text, size + 1, 0644);
}

static void note_write(int err)
{
	if (err && err != conflist.error) {
		log_errno(err, "cannot write %s", conflist.path);
		cluster_event(conflist.agent->cluster, NULL, KUBE_WARNING, "ConflistNotWritten",
			      "cannot write %s: %s", conflist.path, strerror(-err));
	} else if (!err && conflist.last_good) {
		host_count_repair(conflist.agent->host, REPAIR_FILE, conflist.path);
	} else if (!err) {
		log_info("wrote %s", conflist.path);
	}
}

static void keep_in_place(void)
{
	AUTO(cJSON_Delete) cJSON *current = NULL;
	AUTO(cJSON_Delete) cJSON *wanted = NULL;
	int err = read_conflist(&current);

	/* Whoever chains a plugin may be halfway through writing the file. */
	conflist.was_unreadable = err == -EINVAL && conflist.last_good && !conflist.was_unreadable;
	if (conflist.was_unreadable)
		return;

	wanted = conflist_merge(current ? current : conflist.last_good, conflist.socket_path);
	err = 0;
	if (!current || !cJSON_Compare(current, wanted, true)) {
		err = write_conflist(wanted);
		note_write(err);
	}
	conflist.error = err;
	if (!err) {
		cJSON_Delete(conflist.last_good);
		conflist.last_good = take(wanted);
	}
}

static bool is_network_file(const char *name)
{
	const char *suffix = strrchr(name, '.');

	return suffix && (!strcmp(suffix, ".conflist") || !strcmp(suffix, ".conf") ||
			  !strcmp(suffix, ".json"));
}

/* Runtimes use the file that sorts first. */
static void check_rank(void)
{
	AUTO(closedir) DIR *dir = opendir(conflist.dir);
	char first[sizeof(conflist.outranked_by)] = CONFLIST_NAME;
	const struct dirent *entry;

	while (dir && (entry = readdir(dir))) {
		if (entry->d_type != DT_DIR && is_network_file(entry->d_name) &&
		    strcmp(entry->d_name, first) < 0)
			snprintf(first, sizeof(first), "%s", entry->d_name);
	}
	if (strcmp(first, CONFLIST_NAME) == 0)
		first[0] = '\0';
	if (first[0] && strcmp(first, conflist.outranked_by) != 0) {
		cluster_warn(conflist.agent->cluster, "ConflistOutranked",
			     "%s/%s outranks %s, so the runtime uses it for new pods", conflist.dir,
			     first, CONFLIST_NAME);
	}
	memcpy(conflist.outranked_by, first, sizeof(first));
}

static void check(void *context)
{
	if (conflist.last_good || agent_is_ready(conflist.agent))
		keep_in_place();
	check_rank();
}

static void on_readiness(struct agent *agent)
{
	if (conflist.dir[0])
		check(NULL);
}

static void conflist_status(struct agent *agent, struct status *status)
{
	bool written = conflist.last_good && !conflist.error;

	cJSON_AddStringToObject(status_fields(status), "conflist", conflist.path);
	cJSON_AddBoolToObject(status_fields(status), "written", written);
	if (!conflist.dir[0])
		status_summary(status, "cni.confDir is empty, so no conflist is written");
	else
		status_summary(status, "%s%s", conflist.path, written ? "" : " is not written yet");

	if (conflist.error)
		status_problem(status, "Make the folder writable for the agent.",
			       "cannot write %s: %s", conflist.path, strerror(-conflist.error));
	if (conflist.outranked_by[0])
		status_problem(status,
			       "Remove that file, unless it delegates to Weft as Multus does.",
			       "%s/%s outranks %s, so the runtime uses it for new pods",
			       conflist.dir, conflist.outranked_by, CONFLIST_NAME);
}

static int conflist_open(struct agent *agent)
{
	int err;

	conflist.agent = agent;
	conflist.dir = config_string(agent->config, "cni.confDir");
	if (!conflist.dir[0])
		return 0;
	snprintf(conflist.path, sizeof(conflist.path), "%s/%s", conflist.dir, CONFLIST_NAME);
	snprintf(conflist.socket_path, sizeof(conflist.socket_path), "%s/%s", agent->run_dir,
		 SOCKET_NAME);

	err = agent_every(agent, CHECK_PERIOD_MS, check, NULL);
	return err ? fail_errno(err, "cannot look after %s", conflist.path) : 0;
}

static void conflist_close(struct agent *agent)
{
	cJSON_Delete(conflist.last_good);
	conflist = (struct conflist){};
}

static const struct config_key keys[] = {
	{ .name = "cni.confDir",
	  .type = CONFIG_STRING,
	  .fallback = "/etc/cni/net.d",
	  .help = "The folder in which the agent keeps " CONFLIST_NAME
		  ". If empty, it writes none." },
	{},
};

const struct module conflist_module = {
	.name = "cni",
	.keys = keys,
	.open = conflist_open,
	.readiness_changed = on_readiness,
	.close = conflist_close,
	.status = conflist_status,
};
