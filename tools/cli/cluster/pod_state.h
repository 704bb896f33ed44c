/* Judges one of Weft's pods by what its kubelet reports. */
#pragma once

#include "lib/base/json.h"

#define POD_TEXT_SIZE 400

/* From best to worst. */
enum pod_state {
	POD_FINE,
	POD_RESTARTED,	     /* it runs, but it or its node restarted in the last minutes */
	POD_RESTARTED_AGAIN, /* and had done so shortly before */
	POD_UNREADY,
	POD_CRASHING, /* it runs, but has only just restarted, and not for the first time */
	POD_STARTING,
	POD_BROKEN,
};

/*
 * `pod` has the members namespace, name and status of a Pod, and `container`, which names the
 * agent's or the reader's. This returns that container's status, or NULL.
 */
const cJSON *pod_main_status(const cJSON *pod);

/* `text` gets a sentence, or only the pod's name if it is fine. */
enum pod_state pod_state(const cJSON *pod, char text[POD_TEXT_SIZE]);

/* Of the containers other than that one. `text` gets a sentence if the answer is true. */
bool pod_sidecar_is_down(const cJSON *pod, char text[POD_TEXT_SIZE]);
