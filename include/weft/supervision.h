/* What weftd tells `weft supervise`, which comes from the same image. */
#pragma once

/* From --trial: the agent became ready, and left the maps in their old format. */
#define EXIT_TRIAL_PASSED 75

/* From --check: a setting that every node must share differs from the running agent's. */
#define EXIT_CHANGE_REFUSED 78

/* Names a file, to which an agent that fails writes its last error. */
#define CAUSE_FILE_VARIABLE "WEFT_CAUSE_FILE"
