// The prelude has the rest of this header. Sources rely on these coming with it.
#include <algorithm>
#include <limits>
#include <type_traits>
