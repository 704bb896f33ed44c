#include "lib/flow/record/health.h"

uint32_t flow_health(const struct flow *flow, enum health_count count)
{
	bool reply = count == HEALTH_REPLY_RETRANSMITS || count == HEALTH_REPLY_ZERO_WINDOWS;

	if (!(flow->nearest & (reply ? NEAREST_SERVER : NEAREST_CLIENT)))
		return 0;
	switch (count) {
	case HEALTH_RETRANSMITS:
	case HEALTH_REPLY_RETRANSMITS:
		return flow->tcp[reply].retransmits;
	case HEALTH_ZERO_WINDOWS:
	case HEALTH_REPLY_ZERO_WINDOWS:
		return flow->tcp[reply].zero_windows;
	case HEALTH_RESETS:
		return flow->failure == FAILURE_CLIENT_RESET ||
		       flow->failure == FAILURE_SERVER_RESET;
	case HEALTH_FAILED_CONNECTS:
		return flow->failure == FAILURE_REFUSED || flow->failure == FAILURE_UNANSWERED;
	case HEALTH_HANDSHAKES:
		return flow->handshake_us > 0;
	default:
		return flow->handshake_us;
	}
}
