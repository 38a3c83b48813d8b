# Reads the output of `cc -E -dD`, and prints what our headers declare: still C, with one declaration on each line.

/^# [0-9]+ "/ {
    ours = $3 ~ /\/moe\/[a-z_]+\.h"$/
    next
}

!ours || /^#define MOE_[A-Z_]+_H *$/ { next }

/^#/ {
    sub(/ +$/, "")
    print
    next
}

{
    text = text " " $0
    depth += gsub(/[{]/, "{") - gsub(/[}]/, "}")
}

depth == 0 && /[;}] *$/ {
    gsub(/__attribute__\(\(visibility\("default"\)\)\)/, "MOE_API", text)
    gsub(/ +/, " ", text)
    gsub(/^ | $/, "", text)
    print text
    text = ""
}
