#pragma once

namespace sessile::runtime {

/// Sets the function that a long loop calls now and then, on the thread that started the run. It
/// ends the run by throwing.
void set_interruption_check(void (*check)());

/// Calls that function, unless this thread did so a moment ago.
void poll_for_interruption();

}  // namespace sessile::runtime
