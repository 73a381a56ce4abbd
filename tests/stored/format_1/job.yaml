input: input/{0..1}.tar
where: score != 0.6
resolution: 16
resize: none
crop: random
flip: true
seed: 7
